// Samples of conversation data that LLaMA-Factory ships (Apache-2.0). Language models generated their text.
// The sets that they sample have terms of their own, so they serve for tests and benchmarks only.
local github = import 'github.libsonnet';
local file = github('hiyouga/LLaMA-Factory', 'ff6d4d12eeb035d6ce06805a5733dd7b29f2ac30');

{
  alpaca: file('data/alpaca_en_demo.json', 'chat/alpaca_en_demo.json', 'bcc37c64db1a739a0789a1b81f251146fcf4459f903474bc9e3c21bbb5628318'),
}
