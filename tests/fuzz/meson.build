# Each entry is NAME: DEPENDENCIES, for the target fuzz_NAME.c and its inputs in corpus/NAME.
fuzz_targets = {
  'hand_back': preload_internal_dep,
  'ring': declare_dependency(sources: seeded_source, dependencies: lib_internal_dep),
  'shm_greeting': lib_internal_dep,
  'acm': lib_internal_dep,
  'verbs_pairing': preload_internal_dep,
  'local_proof': preload_internal_dep,
  'packet': preload_internal_dep,
  'wire': lib_internal_dep,
  'rules': rules_and_status,
  'go_plan': declare_dependency(sources: go_plan_source, include_directories: preload_includes),
}

foreach name, dependencies : fuzz_targets
  source = 'fuzz_@0@.c'.format(name)
  if get_option('libfuzzer')
    executable('fuzz_' + name, source, dependencies: dependencies, link_args: '-fsanitize=fuzzer')
  else
    test('corpus-' + name,
      executable('fuzz_' + name, source, 'replay.c', dependencies: dependencies),
      args: meson.current_source_dir() / 'corpus' / name,
      suite: ['host', 'quick'])
  endif
endforeach
