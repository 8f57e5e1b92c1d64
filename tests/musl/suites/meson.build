# The tests of the build for musl: scripts/test --musl. Most are the other folders' own programs.
tests_folder = meson.project_source_root() / 'tests'
test_includes = [include_directories('../..'), lib_includes]

# Each is built for glibc, but needs little of it.
archives = []
foreach name : ['check_pic', 'subunit', 'uring']
  archives += '/usr/lib/x86_64-linux-gnu/lib@0@.a'.format(name)
endforeach

glibc_names_args = ['-include', meson.current_source_dir() / 'glibc_names.h']
glibc_names = shared_library('glibc_names', 'glibc_names.c',
  c_args: glibc_names_args,
  include_directories: test_includes)

support_sources = []
foreach name : [
  'support/main', 'support/pair', 'support/firewall', 'support/seeded',
  'behaviour/common', 'behaviour/spawns', 'behaviour/errand', 'behaviour/ring',
  'behaviour/ways_of_executing', 'behaviour/ways_of_forking', 'behaviour/ways_within_a_process',
  'custody/custody',
]
  support_sources += tests_folder / name + '.c'
endforeach
support = static_library('support', support_sources,
  c_args: glibc_names_args,
  include_directories: test_includes)

# What the tests start or load from beside themselves.
foreach name, details : {
  'talker': ['talker', []],
  'holder': ['holder', []],
  'static_holder': ['holder', ['-static']],
}
  executable(name, tests_folder / 'behaviour' / details[0] + '.c',
    include_directories: test_includes,
    link_with: support,
    link_args: details[1])
endforeach
configure_file(input: '/usr/lib/x86_64-linux-gnu/liburing.so.2', output: 'liburing.so.2', copy: true)
shared_module('plug_in', tests_folder / 'calls/plug_in.c')
neighbours = shared_library('neighbours',
  tests_folder / 'behaviour/early.c', tests_folder / 'behaviour/libuv.c')

preload = {
  'TEST_TRANSPORT': 'shm',
  'LD_PRELOAD': meson.project_build_root() / 'preload/librspreload.so',
}
settings = {
  'tcp': {'TEST_TRANSPORT': 'tcp', 'TEST_SAMPLE': '1'},
  'shm': preload + {'RSPRELOAD_RULES': 'auto any *:* after=0 timeout=10s via=shm'},
  'shm-defaults': preload + {'RSPRELOAD_RULES': 'auto any *:*'},
}

# They run on the kernel too, which checks what they expect of musl. But `sparse` is only about
# lanes, and in `processes` musl before 1.2.5 hangs by itself when a child's main thread ends first.
at_once_too = ['calls', 'carried_options', 'descriptors', 'ending', 'hand_back', 'liburing', 'mixes',
  'options', 'order', 'processes', 'signals', 'sleepers', 'threads', 'waiting']
foreach folder, subjects : {
  'musl/suites': ['differences'],
  'behaviour': at_once_too + ['buffers', 'cut_off', 'limits', 'returning', 'reuse', 'sparse', 'stopped'],
  'calls': ['binding', 'faults', 'kernels_part'],
  'custody': ['accepted', 'holders', 'losses', 'process', 'unseen'],
  'guest': ['replaced', 'threads'],
}
  foreach subject : subjects
    name = '@0@-@1@'.format(folder.split('/')[0], subject.replace('_', '-'))
    program = executable(name, tests_folder / folder / 'test_@0@.c'.format(subject),
      c_args: [glibc_names_args, subject == 'replaced' ? '-fno-builtin' : []],
      include_directories: test_includes,
      link_with: [support, glibc_names, subject == 'processes' ? neighbours : []],
      # Their helpers' buffers would fill the stack that musl gives a thread.
      link_args: [archives, '-Wl,-z,stack-size=1048576'],
      export_dynamic: subject == 'replaced')
    foreach setting, env : settings
      if not (setting == 'shm' and (folder != 'behaviour' or subject not in at_once_too)
          or setting == 'tcp' and subject in ['sparse', 'processes'])
        test(name + '-' + setting, program, env: env, suite: 'host', timeout: 400)
      endif
    endforeach
  endforeach
endforeach
