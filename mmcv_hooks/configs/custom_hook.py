# MMEngine and mmdet 3, or an mmcv 1.x model that steps its own optimizers.
# A list replaces the one in `_base_`, so repeat any custom hooks that you inherit.
custom_imports = dict(imports=["gradsafe_plugins.mmcv_hooks"])
custom_hooks = [dict(type="GradSafeHook")]
