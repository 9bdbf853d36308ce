# Table 3: Image bbox without batch negatives.
_base_ = './3ways_nff0_lvisr_image-bbox.py'

model = dict(caption_loss=dict(batch_negatives=False))
