# python tools/train.py configs/photo_ov/1ways_siglip2_photo-ov.py
# Way 1: dropout variants of the frozen text embeddings. Each costs ten times as much as CLIP's.
_base_ = './0ways_siglip2_photo-ov.py'

model = dict(text=dict(num_variants=16))
