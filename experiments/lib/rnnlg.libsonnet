// RNNLG: Wen et al. (EMNLP 2015, NAACL 2016). Apache 2.0. JSON after five comment lines.
local github = import 'github.libsonnet';
local official = github('shawnwun/RNNLG', '61ac6fd1304c9dcf29ea894452e685652718f6f8');

{
  restaurant: {
    train: official(
      'data/original/restaurant/train.json',
      'rnnlg/restaurant/train.json',
      'c59ea956404dc4512a430a06c48412a9bde72c30bd92a78e649312c9075f2fca',
    ),
    valid: official(
      'data/original/restaurant/valid.json',
      'rnnlg/restaurant/valid.json',
      '4061af548f50fc1a5ed63c5763b021e08a1b167919fcbceccbba40e4a696801d',
    ),
    test: official(
      'data/original/restaurant/test.json',
      'rnnlg/restaurant/test.json',
      'e52a84edf121d46a0cbfec66a211f24ccc3e2dd4043317639200904a206c3f9b',
    ),
  },
  hotel: {
    train: official(
      'data/original/hotel/train.json',
      'rnnlg/hotel/train.json',
      'f933b294fcd32d401602abb39d22bc6a360946672132c2b2079e95ccc2e46f9d',
    ),
    valid: official(
      'data/original/hotel/valid.json',
      'rnnlg/hotel/valid.json',
      'd8ce28f0e4e7e108f349153a7d8f7f72010ce97f2c4de633fe9b5b38cab86108',
    ),
    test: official(
      'data/original/hotel/test.json',
      'rnnlg/hotel/test.json',
      '4d0b6dc1da1efd4aabec39a45815aac5f0251c636a6a4a7a51cc2f70cec819b3',
    ),
  },
  tv: {
    train: official(
      'data/original/tv/train.json',
      'rnnlg/tv/train.json',
      '61f102e332eaba7ffff6f084b4a8029dee41a85238f26a3361221879ba411ded',
    ),
    valid: official(
      'data/original/tv/valid.json',
      'rnnlg/tv/valid.json',
      'f8ec70310478835e825015f3d07a569daffb3bc5f5edefa613f497804d0ce6c8',
    ),
    test: official(
      'data/original/tv/test.json',
      'rnnlg/tv/test.json',
      '06cc6aeef5062c3459c68d7a866b79b2579e1f24b1be52f1bde44767cedd3b00',
    ),
  },
  laptop: {
    train: official(
      'data/original/laptop/train.json',
      'rnnlg/laptop/train.json',
      '4e715edeb1a4f70c859b681f18e1798b92d82ca685d65cfaf25c467243b5f409',
    ),
    valid: official(
      'data/original/laptop/valid.json',
      'rnnlg/laptop/valid.json',
      '00d4f13ce2c0661188479463355c244dcf7f9cc27ce2d99dc1029823e9ad6843',
    ),
    test: official(
      'data/original/laptop/test.json',
      'rnnlg/laptop/test.json',
      '787237205d301f574d3642e76766f4b6a5d91851a17d0faaf0b68c52daa9944b',
    ),
  },
}
