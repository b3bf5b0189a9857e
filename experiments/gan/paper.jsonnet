// The published settings, for a GPU. NOT YET RUN, so no result is claimed for it.
// The other discriminator, and the baseline: --config-args "{method: 'cnn'}", or 'likelihood'.
// On MAESTRO, as published: --config-args "{maestro: 'maestro-v1.0.0/maestro-v1.0.0.csv'}".
local piano = import '../lib/piano.libsonnet';
local gan = import 'fw_gan/gan.libsonnet';

local streams(length, memory) = { name: 'streams', length: length, memory: memory };
// The authors' code divides the generator's rates, and in effect their floors, by its number of GPUs.
local gpus = 4;
local on_four_gpus(lr) = { optimizer: { lr: lr / gpus }, lr_scheduler: { min_lr: 1e-4 / gpus } };

function(args={})
  local cnn = std.get(args, 'method') == 'cnn';
  local midi(folder, split) =
    { name: 'midi' } + if 'maestro' in args then { path: args.maestro, split: split } else { path: folder };
  // The library's and the components' defaults are the published ones, as they were written.
  gan({
    model: { name: 'transformer_xl' },  // the paper evaluates its CNN run with window: 128
    masked_lm: { vocabulary: 310 },
    data: {
      train: midi(piano.train, 'train') { augment: true },
      val: midi(piano.valid, 'validation'),
      test: midi(piano.test, 'test'),
    },
    score_last: true,
    likelihood: on_four_gpus(4e-3) { batch_size: 512, micro_batch_size: 128, data_scheduler: streams(128, 1024) },
    // Its length and batch are not published.
    bert: { batch_size: 32 },
    adversarial:
      if cnn then on_four_gpus(1e-3) { batch_size: 256, micro_batch_size: 64, data_scheduler: streams(512, 128) }
      else on_four_gpus(2e-3) { batch_size: 512, micro_batch_size: 32, data_scheduler: streams(128, 1024) },
    algorithm: {
      sampling: { memory: if cnn then 64 else 128 },
      generator_updates: if cnn then { optimizer: { lr: 6.25e-5 / gpus } } else on_four_gpus(2e-3),
    },
  } + { [key]: args[key] for key in std.objectFields(args) if key != 'maestro' })
