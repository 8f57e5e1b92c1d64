foreach name : ['bare_ring', 'crowd', 'other_calls', 'paced', 'shape', 'start_up']
  executable(name, name + '.c', dependencies: [threads, cc.find_library('m')])
endforeach

executable('round_trips', 'round_trips.c', include_directories: public_includes,
  link_with: librdmacm, link_args: '-Wl,--enable-new-dtags',
  dependencies: [threads, ibverbs.partial_dependency(compile_args: true)])

shared_module('no_accept4', 'no_accept4.c')
shared_module('smc_sockets', 'smc_sockets.c')
shared_module('count_verbs', 'count_verbs.c',
  dependencies: [ibverbs.partial_dependency(compile_args: true), cc.find_library('dl', required: false)])

test('costs', python,
  args: files('test_costs.py'),
  env: test_env,
  suite: ['host'],
  timeout: 180)
