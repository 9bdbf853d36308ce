# The second stage of the ResNet's plus recipe.
_base_ = './2ways_plus_r50_photo-ov.py'

init_from = 'work_dirs/2ways_plus_r50_photo-ov/final.pth'
train_cfg = dict(max_epochs=8)
