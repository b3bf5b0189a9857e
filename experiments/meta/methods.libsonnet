// A training stage by its method, so that a baseline is one argument away.
function(method, shared, supervised={}, meta={})
  local stages = {
    supervised: shared + supervised,
    first_order: self.second_order { meta_learner+: { first_order: true } },
    second_order: shared { name: 'meta_trainer' } + meta,
  };
  if std.objectHas(stages, method) then stages[method]
  else error 'unknown method "%s". Choose from: %s.' % [method, std.join(', ', std.objectFields(stages))]
