# Appendix B: Flamingo's gate, x + y tan a.
_base_ = '../2ways_nff0_lvisr.py'

model = dict(neck=dict(gate=dict(form='flamingo')), bbox_head=dict(gate=dict(form='flamingo')))
