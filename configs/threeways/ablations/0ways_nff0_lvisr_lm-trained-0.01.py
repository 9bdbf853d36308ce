# Table 1: the language model is trained at a hundredth of the learning rate.
_base_ = './0ways_nff0_lvisr_lm-trained.py'

optim_wrapper = dict(paramwise_cfg=dict(custom_keys={'text.network': dict(lr_mult=0.01)}))
