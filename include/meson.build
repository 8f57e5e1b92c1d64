public_includes = include_directories('.')

public_includedir = get_option('includedir')
if not get_option('replace_system')
  public_includedir = public_includedir / 'rspreload'
endif

install_headers(
  'rdma/rdma_cma.h',
  'rdma/rdma_cma_abi.h',
  'rdma/rdma_verbs.h',
  'rdma/rsocket.h',
  install_dir: public_includedir / 'rdma')
install_headers('infiniband/acm.h', 'infiniband/ib.h', install_dir: public_includedir / 'infiniband')
