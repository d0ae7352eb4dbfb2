# Add to any LightningCLI program: python main.py fit --config your.yaml --config gradsafe.yaml
trainer:
  callbacks+: # the plus keeps the callbacks that you already have
    - class_path: gradsafe_plugins.lightning.GradSafeCallback
      init_args:
        check_iters: 20
        on_violation: patch
        report_path: gradsafe-report.json
