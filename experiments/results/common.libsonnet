// What the comparisons share. Each file takes { method, split, rate } as its arguments.
{
  backbone: '../../runs/results/backbone-model',
  copying_backbone: '../../runs/results/copying_backbone-model',
  // The method's own entry of `choices`.
  by_method(args, default, choices)::
    local method = std.get(args, 'method', default);
    if std.objectHas(choices, method) then choices[method]
    else error 'unknown method "%s". Choose from: %s.' % [method, std.join(', ', std.objectFields(choices))],
  // Settings are chosen with split: 'val', so the search never reads the test data.
  by_split(args, val, test)::
    local split = std.get(args, 'split', 'test');
    assert split == 'val' || split == 'test' : "split must be 'val' or 'test'.";
    if split == 'val' then val else test,
  // The rate that the search chose, unless one is given.
  rate(args, chosen):: std.get(args, 'rate', chosen),
}
