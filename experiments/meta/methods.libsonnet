// A training stage by its method, so that a baseline is one argument away.
function(method, shared, supervised={}, meta={})
  local stages = {
    supervised: shared + supervised,
    first_order: self.second_order { meta_learner+: { first_order: true } },
    // The control. Without an inner step both orders have the same gradient, and the first is cheaper.
    no_inner_step: self.first_order { meta_learner+: { inner_lr: 0 } },
    second_order: shared { name: 'meta_trainer' } + meta,
  };
  if std.objectHas(stages, method) then stages[method]
  else error 'unknown method "%s". Choose from: %s.' % [method, std.join(', ', std.objectFields(stages))]
