# Table 1: the frozen language model runs in every step, with dropout.
_base_ = '../0ways_nff0_lvisr.py'

model = dict(text=dict(type='LiveTextProvider', dropout=True))
