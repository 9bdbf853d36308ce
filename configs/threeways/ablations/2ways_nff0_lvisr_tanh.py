# The gate with tanh, which Flamingo uses where the paper writes tan.
_base_ = '../2ways_nff0_lvisr.py'

model = dict(neck=dict(gate=dict(activation='tanh')), bbox_head=dict(gate=dict(activation='tanh')))
