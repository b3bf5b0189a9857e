// CommonGen's splits as data sets. Its test references are not the benchmark's, so only the keys are read.
local files = import '../lib/commongen.libsonnet';

{
  train: { name: 'commongen', concepts: files.train_concepts, sentences: files.train_sentences },
  val: { name: 'commongen', concepts: files.dev_concepts, references: files.dev_references },
  test: { name: 'commongen', concepts: files.test_concepts },
}
