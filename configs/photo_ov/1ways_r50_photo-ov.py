# python tools/train.py configs/photo_ov/1ways_r50_photo-ov.py
# Way 1: dropout variants of the frozen text embeddings.
_base_ = './0ways_r50_photo-ov.py'

model = dict(text=dict(num_variants=64))
