# Table 1: 80 templates in training, and 8 at inference.
_base_ = '../0ways_nff0_lvisr.py'

model = dict(text=dict(train_templates=80, test_templates=8))
