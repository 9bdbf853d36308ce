# python tools/test.py configs/threeways/transfer/objects365v1.py CHECKPOINT
# Table 5: Objects365 v1 val, for any checkpoint.

import os

_base_ = '../../_base_/transfer.py'

data_root = os.path.join(os.environ.get('DATA_ROOT', 'data'), 'objects365v1')
test_dataloader = dict(
    dataset=dict(
        data_root=data_root, ann_file='annotations/objects365_val.json', data_prefix=dict(img='val')
    )
)
