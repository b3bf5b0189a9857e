// Spider: Yu et al. (EMNLP 2018), with Spider-Syn and Spider-DK by Gan et al. (2021). CC BY-SA 4.0.
// `train` is Spider-Syn's file, which holds the original questions too.
local github = import 'github.libsonnet';
local official = github('taoyds/spider', 'b7b5b8c890cd30e35427348bb9eb8c6d1350ca7c');
local archive = github('wz1498090183/sql-mind-agent', '1c59a1ecb3a6ce9b39498f296ccdcc9c9b3ef81b');
local syn = github('ygan/Spider-Syn', '0b996a57b7e329c14c300a8fb13661da128a9ddc');
local dk = github('ygan/Spider-DK', '5e16fa1f8cdbb401f3b55d2afb5a7c7435360590');

{
  train: syn(
    'Spider-Syn/train_spider.json',
    'spider/spider_syn/train_spider.json',
    'f045467b2ec33df51362dddfcb9a9424470e3c0c5bacc2e2469805627300964a',
  ),
  dev: official(
    'evaluation_examples/examples/dev.json',
    'spider/dev.json',
    '30d64a3fccde493226df79687aed9e4a1c0129525baf44f29c0573d914d758a4',
  ),
  tables: official(
    'evaluation_examples/examples/tables.json',
    'spider/tables.json',
    '61bb20aa401f03164e2d7f3b16509b7b5f79cc9c943ca7bd159046df1159e2ed',
  ),
  train_gold: archive(
    'spider_data/train_gold.sql',
    'spider/train_gold.sql',
    '20b623d4873dad57f5f66cbeaaee5d400def52d77c5a136bba879605660a6613',
  ),
  dev_gold: archive(
    'spider_data/dev_gold.sql',
    'spider/dev_gold.sql',
    '0b14e99791ebc59741608e68d1d73a6dbb75556c435faa3f4dce816b90c96661',
  ),
  gold_example: official(
    'evaluation_examples/gold_example.txt',
    'spider/gold_example.txt',
    '629c3401ee9cd0717f0b166ee3cd58ee5916088812e18336d8d8df9aea0ea1b2',
  ),
  pred_example: official(
    'evaluation_examples/pred_example.txt',
    'spider/pred_example.txt',
    '416af2fc3f856545c7c123239c413ba6780ac72124a8e2e55c92e50f109d08c3',
  ),
  dk: {
    dev: dk(
      'Spider-DK.json',
      'spider/spider_dk/Spider-DK.json',
      'f8590106c56e0850c2e1412179a78fdcf86f02226ab9f81a4c367d1ae8575397',
    ),
    tables: dk(
      'tables.json',
      'spider/spider_dk/tables.json',
      'aeaa9268303e7d5871c3e6bff4330b997fcdaea4414bba32d0160406527ffe35',
    ),
  },
}
