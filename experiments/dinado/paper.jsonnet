// The published settings, for a GPU. NOT YET RUN, so no result is claimed for it.
// The control: --config-args "{method: 'positives'}".
//
// The published run skipped domain adaptation. For it: --config-args "{adapt: {epochs: 1}}".
local commongen = import 'data.libsonnet';
local dinado = import 'fw_dinado/dinado.libsonnet';

function(args={})
  // The library's defaults are the published ones.
  dinado({
    model: { pretrained: 'openai-community/gpt2-large', prompt_prefix: '<|endoftext|> ' },
    oracle: 'concepts',
    data: commongen { [if std.objectHas(args, 'adapt') then 'adapt']: commongen.train { conditional: false } },
    trainer: { save_every_n: 'epoch' },
  } + args)
