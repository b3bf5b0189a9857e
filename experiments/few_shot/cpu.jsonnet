// 5-way 5-shot intents in unseen domains of CLINC150: --config-args "{method: 'maml'}", reptile or ordinary.
local clinc = (import '../lib/clinc150.libsonnet') + { name: 'clinc150' };
local inner = { inner_lr: 0.1, inner_steps: 5 };
local episodes = { name: 'meta_trainer', data_scheduler: 'few_shot', max_steps: 300 };
local methods = {
  maml: episodes { meta_learner: inner { name: 'maml', first_order: true, inner_weight: 0 } },
  reptile: episodes { meta_learner: inner { name: 'reptile' } },
  ordinary: { max_steps: 300, batch_size: 50 },
};

function(args={}) {
  model: { name: 'classifier', pretrained: 'sentence-transformers/all-MiniLM-L6-v2' },
  data: {
    train: clinc { domains: ['banking', 'credit_cards', 'kitchen_and_dining', 'meta', 'small_talk', 'utility'] },
    val: clinc { domains: ['home', 'work'] },
    test: clinc { domains: ['auto_and_commute', 'travel'] },
  },
  stages: [
    methods[std.get(args, 'method', 'maml')] { optimizer: { lr: 1e-4 }, clip_grad: 1, evaluators: [] },
    { id: 'test', name: 'evaluate', evaluators: [{ name: 'few_shot', data: 'test', episodes: 200, meta_learner: inner { name: 'maml' } }] },
  ],
}
