# mmdet 2 with a top-level `fp16`, which bypasses the hook registry. The first line replaces `custom_imports`.
__import__("gradsafe_plugins.mmcv_hooks").mmcv_hooks.install()
optimizer_config = dict(type="SafeOptimizerHook")
fp16 = dict(loss_scale=512.0)
