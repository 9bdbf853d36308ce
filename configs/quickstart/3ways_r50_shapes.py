# The second stage of `threeways quickstart`.
_base_ = '../photo_ov/3ways_r50_photo-ov.py'

data_root = 'work_dirs/quickstart/shapes'
train_dataloader = dict(dataset=dict(data_root=data_root))
val_dataloader = test_dataloader = dict(dataset=dict(data_root=data_root))
train_cfg = dict(max_epochs=3, val_epochs=None)

caption_source = data_root + '/captions'
init_from = 'work_dirs/quickstart/2ways_r50_shapes/final.pth'
caption_dataloader = dict(
    dataset=dict(labels='work_dirs/quickstart/2ways_r50_shapes/labels', keep_fraction=0.9)
)
