pytest_plugins = ["spec.plugin", "spec.checker.plugin"]
