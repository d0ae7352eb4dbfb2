"""This package follows the runners of mmcv and MMEngine."""
