pattern = declare_dependency(
  link_with: static_library('pattern', 'pattern.c', seeded_source, include_directories: '..'),
  include_directories: '..')

workload = declare_dependency(
  link_whole: static_library('workload', 'streams.c', 'connection.c', 'inject.c', clock_source,
    include_directories: lib_includes,
    dependencies: [pattern, ibverbs]),
  dependencies: [pattern, threads, cc.find_library('dl', required: false)],
  link_args: ['-Wl,--no-as-needed', '-libverbs'])
executable('streams', dependencies: workload, export_dynamic: true)
# A set-uid program ignores $ORIGIN.
executable('streams_linked',
  dependencies: workload,
  link_with: librspreload,
  build_rpath: meson.project_build_root() / 'preload')

test('faults-failover', python,
  args: files('test_failover.py'),
  env: test_env,
  suite: ['two-hosts'],
  timeout: 400)
test('faults-failover-100', python,
  args: [files('test_failover.py'), '-k', 'random'],
  env: test_env + {'TEST_LANE_FAILURES': '100'},
  suite: ['two-hosts', 'long'],
  timeout: 3000)

deaths = executable('test_deaths', 'test_deaths.c', clock_source,
  include_directories: lib_includes,
  dependencies: [pattern, pair_support])
foreach transport, place : {'tcp': 'host', 'shm': 'host', 'verbs': 'verbs'}
  test('faults-deaths-' + transport, deaths,
    env: lane_env[transport] + {'TEST_KILLS': transport == 'verbs' ? '10' : '100'},
    suite: place,
    timeout: 200)
  if transport != 'tcp'
    test('faults-deaths-@0@-defaults'.format(transport), deaths,
      env: default_env[transport] + {'TEST_KILLS': '10'},
      suite: transport == 'shm' ? place : [place, 'long'],
      timeout: 400)
    test('faults-kills-1000-' + transport, deaths,
      env: lane_env[transport] + {'TEST_KILLS': '1000', 'CK_RUN_CASE': 'random'},
      suite: [place, 'long'],
      timeout: 3000)
  endif
endforeach

test('faults-shortages-shm', python,
  args: files('test_shortages.py'),
  env: test_env + {'TEST_TRANSPORT': 'shm'},
  suite: 'host',
  timeout: 200)
foreach name, stride : {'verbs': '61', 'verbs-all': '1'}
  test('faults-shortages-' + name, python,
    args: files('test_shortages.py'),
    env: test_env + {'TEST_TRANSPORT': 'verbs', 'TEST_STRIDE': stride},
    suite: stride == '1' ? ['verbs', 'long'] : ['verbs'],
    timeout: stride == '1' ? 3000 : 400)
endforeach

test('faults-shm-peer', python, args: files('test_shm_peer.py'), env: test_env, suite: 'host', timeout: 120)
# The lab is where a test is sure to be root.
test('faults-strangers', python, args: files('test_strangers.py'), env: test_env, suite: 'two-hosts', timeout: 200)

soak = ['-m', 'faults.soak']
test('faults-soak-short', python,
  args: [soak, '--seconds=6', '--lifetime=50000'],
  env: test_env,
  suite: 'host',
  timeout: 120)
test('faults-soak-shm', python, args: soak, env: test_env, suite: ['host', 'long'], timeout: 1200)
test('faults-soak-verbs', python,
  args: [soak, '--transport=verbs'],
  env: test_env,
  suite: ['two-hosts', 'long'],
  timeout: 1500)
