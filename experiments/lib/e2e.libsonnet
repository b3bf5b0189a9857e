// E2E NLG Challenge: Novikova, Dušek and Rieser (SIGDIAL 2017). CC BY-SA 4.0. Columns: mr, ref.
// `train` is Juraj Juraska's filtered version, so scores are not comparable with the challenge's.
local github = import 'github.libsonnet';
local slug2slug = github('jjuraska/slug2slug', '3a1629a05ad6204aac07c24c6250b06311bc28b2');
local official = github('tuetschek/e2e-dataset', 'ab0d967dd5729ce455ef14ba9ffafc456a335264');

{
  train: slug2slug(
    'data/rest_e2e/trainset_filtered2.csv',
    'e2e/trainset_filtered2.csv',
    '905138f9741d2a6a7c7d5cd50f795c6d062bc7c91810c33b5597ed1b0951b4c0',
  ),
  dev: official(
    'devset.csv',
    'e2e/devset.csv',
    'fc26b78cdb849c80545f513b223d1e051138b43882eeb79e3eb153e689c864f9',
  ),
  test: official(
    'testset_w_refs.csv',
    'e2e/testset_w_refs.csv',
    'edc8db685e39bb9824d5bd70c18b1c9b0412d14b527aa960e2d1c8251ee15ccd',
  ),
}
