# Table 2: the FCOS head, without gates.
_base_ = '../1ways_nff0_lvisr.py'

model = dict(bbox_head=dict(type='GatedFCOSHead', stacked_convs=4))
