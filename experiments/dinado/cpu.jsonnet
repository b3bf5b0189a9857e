// flan-t5-small on CommonGen, which it can do without fine-tuning. docs/results.md has the scores.
// The other arms: --config-args "{method: 'positives'}", 'end' or 'unsteered'.
// `length` is the share of the prompts and steps to take, and split: 'val' scores the sets for tuning.
local commongen = import 'data.libsonnet';
local dinado = import 'fw_dinado/dinado.libsonnet';
local helpers = (import 'fw/pipeline.libsonnet')('dinado/cpu');

// CommonGen's test references are not public, so its development sets are parted in two.
local held_out = commongen.val { shuffle_seed: 0 };
local splits = { val: held_out { limit: 300 }, test: held_out { skip: 300 } };
local judged(label, decoder) = {
  name: 'oracle',
  oracle: 'concepts',
  label: label,
  decoder: decoder { max_new_tokens: 40 },
  batch_size: 128,
  coverage: true,
  metrics: [{ name: 'bleu', lowercase: true }],
};
local after = {
  id: 'after',
  name: 'evaluate',
  evaluators: [
    judged('sampled', { name: 'sample', num_samples: 4 }),
    judged('beam', { name: 'beam', num_beams: 4 }) { likelihood: true },
  ],
};

function(args={})
  local options = { method: 'prefixes', rate: 3e-3, length: 1, split: 'test' } + args;
  local method = helpers.one_of('method', options.method, ['prefixes', 'positives', 'end', 'unsteered']);
  // Either way there are about 48,000 rows. With `end`, a third of them are human sentences, as published.
  local rows = if method == 'end' then { class_on: 'end', prompts: 8000, samples: 4 } else { class_on: 'prefixes', prompts: 3000, samples: 16 };
  local pipeline = dinado({
    method: if method == 'positives' then 'positives' else 'merge',
    model: {
      name: 'seq2seq_lm',
      pretrained: 'google/flan-t5-small',
      prompt_prefix: 'Generate a sentence that includes all the following words: ',
    },
    oracle: 'concepts',
    data: {
      prompts: commongen.train { limit: std.ceil(rows.prompts * options.length), shuffle_seed: 0 },
      val: splits[helpers.one_of('split', options.split, std.objectFields(splits))],
    },
    sampler: { num_samples: rows.samples, max_new_tokens: 40 },
    adapter: 'lora',
    class_on: rows.class_on,
    norm_input: 'steering',
    steer: {
      max_steps: std.ceil(1500 * options.length),
      batch_size: 32,
      micro_batch_size: 16,  // Two halves by length have less padding than the whole.
      optimizer: { lr: options.rate },
      [if method != 'positives' then 'param_groups']: [{ name: 'norm', match: ['norm'], lr: 3e-5 }],
      lr_scheduler: { name: 'linear', warmup_steps: 10 },
      clip_grad: 1,
      report_every_n: 125,
      save_every_n: 50,
      keep_last: 1,
    },
  });
  local steering = [each for each in pipeline.stages if each.name != 'evaluate'];
  if method == 'unsteered' then { model: pipeline.model, data: { val: pipeline.data.val }, stages: [after] }
  else pipeline { stages: steering + [after] }
