// Overnight: Wang, Berant and Liang (ACL 2015), as tokenised for tensor2struct. No licence is stated
// for the data. TSV without a header: question, logical form, domain.
local github = import 'github.libsonnet';
local tensor2struct = github('berlino/tensor2struct-public', 'e7492d41af342263d7d0ffe55720abb6b7a4d683');

{
  basketball: {
    train: tensor2struct(
      'data/overnight/jonathan-full/basketball_train.tsv',
      'overnight/basketball_train.tsv',
      '814f93ccf13e10f1e4ca8a2076c9e2700c1b73b8e81db56cc2694a9ec3359851',
    ),
    test: tensor2struct(
      'data/overnight/jonathan-full/basketball_test.tsv',
      'overnight/basketball_test.tsv',
      '0ea9d4a67ba752f5b657a8557e88a2b51a9d995f5a706e545f7d52cfbe5bc168',
    ),
  },
  blocks: {
    train: tensor2struct(
      'data/overnight/jonathan-full/blocks_train.tsv',
      'overnight/blocks_train.tsv',
      'd8bc5d5c74983c8224f23e0d973598ba8ef5db6e8b9b057a390db9d78e9c608d',
    ),
    test: tensor2struct(
      'data/overnight/jonathan-full/blocks_test.tsv',
      'overnight/blocks_test.tsv',
      '0262ababe9c403bfd2736cd7fdcf5afcd624e649eb11cd9906234e292b4f81ac',
    ),
  },
  calendar: {
    train: tensor2struct(
      'data/overnight/jonathan-full/calendar_train.tsv',
      'overnight/calendar_train.tsv',
      '648512596d28128c204c403b0ca0a6488c879af6933debb94d9faabfda196a34',
    ),
    test: tensor2struct(
      'data/overnight/jonathan-full/calendar_test.tsv',
      'overnight/calendar_test.tsv',
      'd28310b714f85682e6f3ff804b3940512c7c69fe4f639a913138fdb114722122',
    ),
  },
  housing: {
    train: tensor2struct(
      'data/overnight/jonathan-full/housing_train.tsv',
      'overnight/housing_train.tsv',
      '5639dd836c866d31ac48a3c71b4f9461ba7f988b7ba41250fed086eb6aa4caf6',
    ),
    test: tensor2struct(
      'data/overnight/jonathan-full/housing_test.tsv',
      'overnight/housing_test.tsv',
      '52713c18021e3cade5e630c52b81670a1d475a9740df90c2737421022dbb9414',
    ),
  },
  publications: {
    train: tensor2struct(
      'data/overnight/jonathan-full/publications_train.tsv',
      'overnight/publications_train.tsv',
      'f9f0cafca0ed70343094b32f3966b8f6f369f186c54d205071b0fdb39ea4355e',
    ),
    test: tensor2struct(
      'data/overnight/jonathan-full/publications_test.tsv',
      'overnight/publications_test.tsv',
      'f1cdee9d3bf568156fddcebe5933dc71af4cf053b48715da8eea5c43b8ef2f8a',
    ),
  },
  recipes: {
    train: tensor2struct(
      'data/overnight/jonathan-full/recipes_train.tsv',
      'overnight/recipes_train.tsv',
      '862e32521be63a6710f2e7a00873fdccaa11cdde1267fccae1ed3a701180c6e0',
    ),
    test: tensor2struct(
      'data/overnight/jonathan-full/recipes_test.tsv',
      'overnight/recipes_test.tsv',
      'a4c029a1ce85631f5a9e1c33e3ffde0cd99fd5e9544fe474ebbc7a5ba2369544',
    ),
  },
  restaurants: {
    train: tensor2struct(
      'data/overnight/jonathan-full/restaurants_train.tsv',
      'overnight/restaurants_train.tsv',
      '71c49a3f2f77660dc36641906b3abff891fac3fc4ee323bacbb50e420ed5ad94',
    ),
    test: tensor2struct(
      'data/overnight/jonathan-full/restaurants_test.tsv',
      'overnight/restaurants_test.tsv',
      'f62f6762c0c66f2504ba8c039a548121d7199e6857440437724b27c2978c3563',
    ),
  },
  socialnetwork: {
    train: tensor2struct(
      'data/overnight/jonathan-full/socialnetwork_train.tsv',
      'overnight/socialnetwork_train.tsv',
      '17781962bfd6d92ef6ce121b44d554daf4458dd070689553c1fde3a0e3f4382b',
    ),
    test: tensor2struct(
      'data/overnight/jonathan-full/socialnetwork_test.tsv',
      'overnight/socialnetwork_test.tsv',
      '3771c8b3909767caeee6cece22d547de6c17644acb984e9352beaa2034b33fc2',
    ),
  },
}
