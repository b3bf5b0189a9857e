// Applies one --set. Each level is extended, never rebuilt, so `self` and `$` see the new value.
local field(node, key, default=null) =
  if std.isObject(node) && std.objectHasAll(node, key) then node[key] else default;

local stageId(stage) = field(stage, 'id', 'train');

function(experiment, path, value)
  local fail(depth, problem) =
    error '--set %s: %s %s' % [std.join('.', path), std.join('.', path[:depth]), problem];

  // A stage goes by its id; any other item by its name. Either goes by its position.
  local position(items, depth) =
    local key = path[depth];
    local positions = std.range(0, std.length(items) - 1);
    local label(item) =
      if path[:depth] == ['stages'] then stageId(item)
      else if std.isString(item) then item
      else field(item, 'name');
    local named = [i for i in positions if label(items[i]) == key];
    local found = if named != [] then named else [i for i in positions if '' + i == key];
    local choices = [if label(items[i]) == null then '' + i else label(items[i]) for i in positions];
    if std.length(found) == 1 then found[0]
    else if found != [] then fail(depth, 'has several "%s". Use a position, from 0.' % key)
    else fail(depth, 'has no "%s". It has: %s.' % [key, std.join(', ', choices)]);

  local set(node, depth) =
    if depth == std.length(path) then value
    else if node == null then set({}, depth)
    else if std.isString(node) then set({ name: node }, depth)
    else if std.isArray(node) then
      local chosen = position(node, depth);
      assert chosen >= 0;  // evaluates it even if the list is empty
      std.mapWithIndex(function(i, item) if i == chosen then set(item, depth + 1) else item, node)
    else if std.isObject(node) then
      local key = path[depth];
      node { [key]: set(if key in super then super[key], depth + 1) }
    else fail(depth, 'is a %s, so it has no "%s".' % [std.type(node), path[depth]]);

  local has(key) = std.objectHas(experiment, key);

  if path[0] == 'stages' && std.length(path) > 1 && has('train') && !has('stages') then
    if position([experiment.train], 1) == 0 then experiment { train: set(super.train, 2) }
    else experiment
  else if path[0] == 'train' && has('stages') && !std.objectHasAll(experiment, 'train') then
    if std.member(std.map(stageId, experiment.stages), 'train') then
      (import 'overrides.libsonnet')(experiment, ['stages'] + path, value)
    else
      error '--set %s: no stage has the id "train", so write stages.<id>.%s'
            % [std.join('.', path), std.join('.', path[1:])]
  else set(experiment, 0)
