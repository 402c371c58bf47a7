pytest_plugins = ["spec.support.plugin"]
