// Helpers for a library that expands its options into stages. `library` begins each error message.
function(library) {
  local helpers = self,
  one_of(what, value, choices)::
    if std.member(choices, value) then value
    else error '%s: unknown %s "%s". Choose from: %s.' % [library, what, value, std.join(', ', choices)],
  // True, or an error for the first key of `object` that is not among `keys`.
  only(what, object, keys):: std.all([helpers.one_of(what, key, keys) == key for key in std.objectFields(object)]),
  // `defaults` with the user's options. `types` has the JSON types that each option may have.
  options(given, defaults, types)::
    assert helpers.only('option', given, std.objectFields(defaults));
    local wrong = [key for key in std.objectFields(given) if !std.member(std.split(types[key], '|'), std.type(given[key]))];
    assert wrong == [] : '%s: the option %s must be of the type %s, not %s.' % [library, wrong[0], std.strReplace(types[wrong[0]], '|', ' or '), std.type(given[wrong[0]])];
    defaults + given,
  named(component):: if std.isString(component) then { name: component } else component,
  // Objects merge key by key, but a component of another name replaces the old one.
  merge(old, new)::
    if std.isObject(old) && std.get(old, 'name') == new && std.isString(new) then old
    else if std.isObject(old) && std.isObject(new) && std.get(new, 'name', std.get(old, 'name')) == std.get(old, 'name')
    then old + { [key]: helpers.merge(std.get(old, key), new[key]) for key in std.objectFields(new) }
    else new,
  when(condition, stage):: if condition then [stage] else [],
  // A trainer from several layers of keys. A later max_steps or epochs replaces the earlier length.
  trainer(layers)::
    local has_length(layer) = std.objectHas(layer, 'max_steps') || std.objectHas(layer, 'epochs');
    local without_length(stage) = { [key]: stage[key] for key in std.objectFields(stage) if key != 'max_steps' && key != 'epochs' };
    std.foldl(function(old, new) helpers.merge(if has_length(new) then without_length(old) else old, new), layers, {}),
}
