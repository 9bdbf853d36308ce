"""The same as `threeways test`."""

import sys

from mmdet_threeways.cli.main import main

if __name__ == '__main__':
    sys.exit(main(['test', *sys.argv[1:]]))
