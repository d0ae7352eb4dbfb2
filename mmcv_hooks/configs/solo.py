# SOLO and other code on mmcv 0.2.16. These lines replace `optimizer_config` in your config.
# Under `gradsafe run tools/train.py` the first one can go.
__import__("gradsafe_plugins.mmcv_hooks").mmcv_hooks.install()
optimizer_config = dict(type="SafeOptimizerHook", grad_clip=dict(max_norm=35, norm_type=2))
