// What `make quickstart` runs: the experiment that `fw init` writes, on its generated sample data.
(import '../framework/fw/cli/starter/experiment.jsonnet') {
  data+: {
    train+: { path: '../framework/fw/cli/starter/train.csv' },
    val+: { path: '../framework/fw/cli/starter/val.csv' },
  },
}
