# python tools/test.py configs/threeways/transfer/lvis_minival.py CHECKPOINT
# LVIS minival, by the standard protocol, for any checkpoint.

import os

_base_ = '../../_base_/transfer.py'

data_root = os.path.join(os.environ.get('DATA_ROOT', 'data'), 'lvis_v1')
test_dataloader = dict(
    dataset=dict(
        data_root=data_root, type='OpenLVISDataset', ann_file='annotations/lvis_v1_minival.json'
    )
)
test_evaluator = dict(type='OpenLVISMetric')
