# Table 2: the FCOS head, with gates.
_base_ = '../2ways_nff0_lvisr.py'

model = dict(bbox_head=dict(type='GatedFCOSHead', stacked_convs=4))
