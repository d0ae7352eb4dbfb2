# mmcv 1.x and mmdet 2. Put these lines in your config; a `grad_clip` from `_base_` is kept.
custom_imports = dict(imports=["gradsafe_plugins.mmcv_hooks"])
optimizer_config = dict(type="SafeOptimizerHook")
