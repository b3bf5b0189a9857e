// Two systems' outputs on the E2E test set, with known scores: Dušek, Novikova and Rieser (2019).
// No licence is stated.
local github = import 'github.libsonnet';
local official = github('tuetschek/e2e-eval', '412dcfd59a6152161228077b351ec8eeed2b439e');

{
  tgen: official(
    'system_outputs/primary/tgen.tsv',
    'metric-oracles/tgen.tsv',
    'eefca577ca4f5c9027119113adadba800d185289485bd9d775f72513898756a3',
  ),
  tnt: official(
    'system_outputs/all/tnt/System%201/Primary-Sys1.segscores.tsv',
    'metric-oracles/Primary-Sys1.segscores.tsv',
    '54acbe7f833375d05e2011f0b2e4a9529b40b30eb0621fa219645b8d30eb23f4',
  ),
}
