# Table 1: the language model is trained at the full learning rate.
_base_ = '../0ways_nff0_lvisr.py'

model = dict(text=dict(type='LiveTextProvider', trained=True))
