// COGS: Kim and Linzen (EMNLP 2020). MIT. TSV without a header: sentence, logical form, category.
// `gen_sample` is the sample of the generalisation set drawn by Conklin et al. (ACL 2021).
local github = import 'github.libsonnet';
local official = github('najoungkim/COGS', '165a7b669eade971fa47bf568a2e51925360fed8');
local tensor2struct = github('berlino/tensor2struct-public', 'e7492d41af342263d7d0ffe55720abb6b7a4d683');

{
  train: official(
    'data/train.tsv',
    'cogs/train.tsv',
    '220b3804b562c0156ee986eff1bdd15c27e52142549362a64f57baf86e304c78',
  ),
  dev: official(
    'data/dev.tsv',
    'cogs/dev.tsv',
    'ab66388a309c7ac1ad210c781a6a0ce12281a9ef24619a12422a752cef61bc21',
  ),
  test: official(
    'data/test.tsv',
    'cogs/test.tsv',
    '68f8e51e9f6d9cd22d64efe68dd21d7ea5ba327e9a2359481030161aea757035',
  ),
  gen_cases: official(
    'data/gen_cases_to_paper_sections.json',
    'cogs/gen_cases_to_paper_sections.json',
    'd41606ea764176682c26012a98ab73f143b042a57ce4159de8120d69f60921f5',
  ),
  gen_sample: tensor2struct(
    'data/cogs/raw/cogs/gen_samples.tsv',
    'cogs/gen_samples.tsv',
    'a87994edec339c2941b6092de115841d26331b3d6f304e5112d4594f005522c5',
  ),
}
