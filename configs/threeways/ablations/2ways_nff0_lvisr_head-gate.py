# Table 2: the gate around the head only.
_base_ = '../2ways_nff0_lvisr.py'

model = dict(neck=dict(gate=None))
