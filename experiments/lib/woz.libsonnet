// WOZ 2.0: Wen et al. (EACL 2017) and Mrkšić et al. (ACL 2017). Apache 2.0.
local github = import 'github.libsonnet';
local official = github('nmrksic/neural-belief-tracker', '63b5933d867fd9dacc2bfadcc5f6be3a3ef8ee77');
local file(split, sha256) = official('data/woz/woz_%s_en.json' % split, 'woz/woz_%s_en.json' % split, sha256);

{
  train: file('train', '7cd9e971553e5f3e80bb0c93164bf4c619c7f49f45d636a0512474cdeb074485'),
  valid: file('validate', 'ae1ea9067fd05c0179d349f140b38de1b2db587d5bfcb4f99ef0d77474ab00ad'),
  test: file('test', '3673e433b21a6b0d74e9144bd059e64b29bc3e1c5dc0e18654a98ec597c0d72c'),
}
