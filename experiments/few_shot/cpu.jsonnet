// 5-way 5-shot intents in unseen domains of CLINC150. --config-args "{method: 'reptile'}" picks another method.
local clinc = (import '../lib/clinc150.libsonnet') + { name: 'clinc150' };
local inner = { name: 'maml', inner_lr: 0.01, inner_steps: 3 };
local few_shot(data, episodes) = [{ name: 'few_shot', data: data, episodes: episodes, meta_learner: inner }];
local methods = {
  maml: { name: 'meta_trainer', data_scheduler: 'few_shot', meta_learner: inner { first_order: true, inner_weight: 0 } },
  reptile: { name: 'meta_trainer', data_scheduler: 'few_shot', meta_learner: inner { name: 'reptile' } },
  ordinary: { batch_size: 50 },
};

function(args={}) {
  model: { name: 'classifier', pretrained: 'sentence-transformers/all-MiniLM-L6-v2' },
  data: {
    train: clinc { domains: ['banking', 'credit_cards', 'kitchen_and_dining', 'meta', 'small_talk', 'utility'] },
    val: clinc { domains: ['home', 'work'] },
    test: clinc { domains: ['auto_and_commute', 'travel'] },
  },
  stages: [
    methods[std.get(args, 'method', 'maml')] { max_steps: 100, optimizer: { lr: 3e-5 }, evaluators: few_shot('val', 20) },
    { id: 'test', name: 'evaluate', evaluators: few_shot('test', 100) },
  ],
}
