// 5-way 5-shot intents in unseen domains of CLINC150. --config-args "{method: 'reptile'}" picks another method.
local clinc = (import '../lib/clinc150.libsonnet') + { name: 'clinc150' };
local sgd = { name: 'maml', inner_lr: 1, inner_weight: 0 };
local adam = { name: 'reptile', inner_optimizer: { name: 'adam', lr: 1e-4 }, inner_steps: 5 };
local methods = {
  maml: { name: 'meta_trainer', data_scheduler: 'few_shot', meta_learner: sgd },
  reptile: { name: 'meta_trainer', data_scheduler: 'few_shot', meta_learner: adam { inner_steps: 2 } },
  ordinary: { batch_size: 50, optimizer+: { lr: 1e-4 } },
};
local few_shot(data, episodes) = [
  { name: 'few_shot', data: data, episodes: episodes, label: data + '_sgd', meta_learner: sgd },
  { name: 'few_shot', data: data, episodes: episodes, label: data + '_adam', meta_learner: adam },
];

function(args={}) {
  model: { name: 'classifier', pretrained: 'sentence-transformers/all-MiniLM-L6-v2' },
  data: {
    train: clinc { domains: ['banking', 'credit_cards', 'kitchen_and_dining', 'meta', 'small_talk', 'utility'] },
    val: clinc { domains: ['home', 'work'] },
    test: clinc { domains: ['auto_and_commute', 'travel'] },
  },
  stages: [
    { max_steps: 200, optimizer: { lr: 3e-5 }, clip_grad: 1, eval_every_n: null, evaluators: few_shot('val', 20) } + methods[std.get(args, 'method', 'maml')],
    { id: 'test', name: 'evaluate', evaluators: few_shot('test', 100) },
  ],
}
