// CommonGen: Lin et al. (Findings of EMNLP 2020). MIT.
// `test_references` are not the benchmark's human references; score BLEU on dev.
local github = import 'github.libsonnet';
local training = github('LHRYANG/CommonGen', 'c4b56a9aa8ae19c8521847165a7a59e18207e686');
local dinado = github('PlusLabNLP/DiNADO', '96d1338fe2123dbf5d1b41ffff26f8d2be29a0da');

{
  train_concepts: training(
    'data/train_src.txt',
    'commongen/train_src.txt',
    '8a7dd5cbf06c06dff985ca8f69d47f0eed12de482863c141d4bde6317eaad250',
  ),
  train_sentences: training(
    'data/train_trg.txt',
    'commongen/train_trg.txt',
    '4a9582745b70481ff4775c10167ca0a35887518106160eca26755d15a73a1b29',
  ),
  dev_concepts: dinado(
    'evaluation/common_gen-keys-dev.txt',
    'commongen/common_gen-keys-dev.txt',
    'fdb88f3cc22167dcf7868e3c287b5b0e266fedad0235eefe3162b2f020480f4b',
  ),
  dev_references: dinado(
    'evaluation/common_gen-ref-dev.txt',
    'commongen/common_gen-ref-dev.txt',
    '4e651d30fac7a44fad3cab53f5ad49677d043e06b1b133cf9fa69b772d9809ae',
  ),
  test_concepts: dinado(
    'evaluation/common_gen-keys-test.txt',
    'commongen/common_gen-keys-test.txt',
    'c4c0e169f09d87c1c4a7d087aae336e8eb01f2c34ba394044c72ac587f55b42e',
  ),
  test_references: dinado(
    'evaluation/common_gen-ref-test.txt',
    'commongen/common_gen-ref-test.txt',
    '898f3c2a58382f2ef22448c1a3233dd629298040098c05902fb0771173fb064e',
  ),
}
