# python tools/test.py configs/threeways/transfer/coco.py CHECKPOINT
# Table 5: COCO val2017, for any checkpoint.

import os

_base_ = '../../_base_/transfer.py'

data_root = os.path.join(os.environ.get('DATA_ROOT', 'data'), 'coco')
test_dataloader = dict(
    dataset=dict(
        data_root=data_root,
        ann_file='annotations/instances_val2017.json',
        data_prefix=dict(img='val2017'),
    )
)
