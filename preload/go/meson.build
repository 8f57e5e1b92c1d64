go_plan_source = files('plan.c')
wrapper_sources += files('request.c')

if host_machine.cpu_family() == 'x86_64' and not get_option('musl')
  # A sanitizer cannot follow this code from one stack to another, and its runtime would come
  # between the loader and the thread pointer.
  go_options = ['b_sanitize=none']
  # The stubs return by jumps to Go's code, which has no marks for them.
  go_args = [tls_args, '-U_FORTIFY_SOURCE', '-fcf-protection=none']

  go_library = shared_library('rspreload-go', 'calls.c', 'divert.c', 'entry.S', go_plan_source,
    include_directories: preload_includes,
    c_args: go_args,
    dependencies: threads,
    link_args: [prefix_maps, '-Wl,-z,now'],
    override_options: go_options,
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_dir: private_libdir / 'go')

  executable('rspreload-go', 'loader.c', go_plan_source,
    include_directories: preload_includes,
    c_args: [go_args,
      '-DMAIN_LIBRARY="librspreload@0@.so"'.format(get_option('b_sanitize') == 'none' ? '-main' : '')],
    dependencies: [threads, cc.find_library('dl', required: false)],
    link_with: go_library,
    link_args: prefix_maps,
    override_options: go_options,
    pie: true,
    install: true,
    install_rpath: '$ORIGIN',
    install_dir: private_libdir / 'go')
endif
