install_man('man/librspreload.7', 'man/rspreload-rules.5', 'man/rspreload.1')
install_subdir('.',
  install_dir: get_option('datadir') / 'doc/rspreload/manual',
  strip_directory: true,
  exclude_directories: 'man',
  exclude_files: ['meson.build', 'contributing.md'])

# Pages with the names of the system's go in a folder of our own, for `man -M`, unless asked.
rdmacm_mandir = get_option('replace_system') ? get_option('mandir') : get_option('datadir') / 'rspreload/man'

# Each page of section 3, and the other calls that it describes.
rdmacm_pages = {
  'rdma_bind_addr': ['rdma_resolve_addr', 'rdma_resolve_route', 'rdma_get_local_addr',
    'rdma_get_peer_addr', 'rdma_get_src_port', 'rdma_get_dst_port'],
  'rdma_connect': ['rdma_listen', 'rdma_accept', 'rdma_reject', 'rdma_notify', 'rdma_disconnect'],
  'rdma_create_ep': ['rdma_get_request', 'rdma_destroy_ep'],
  'rdma_create_id': ['rdma_destroy_id', 'rdma_migrate_id', 'rdma_set_option'],
  'rdma_create_qp': ['rdma_create_qp_ex', 'rdma_destroy_qp', 'rdma_create_srq',
    'rdma_create_srq_ex', 'rdma_destroy_srq'],
  'rdma_establish': ['rdma_init_qp_attr', 'rdma_set_local_ece', 'rdma_get_remote_ece',
    'rdma_reject_ece'],
  'rdma_get_cm_event': ['rdma_ack_cm_event', 'rdma_write_cm_event', 'rdma_event_str',
    'rdma_create_event_channel', 'rdma_destroy_event_channel'],
  'rdma_get_devices': ['rdma_free_devices'],
  'rdma_getaddrinfo': ['rdma_freeaddrinfo', 'rdma_resolve_addrinfo', 'rdma_query_addrinfo'],
  'rdma_join_multicast': ['rdma_join_multicast_ex', 'rdma_leave_multicast'],
  'rdma_post_send': ['rdma_post_recv', 'rdma_post_read', 'rdma_post_write', 'rdma_post_ud_send',
    'rdma_post_sendv', 'rdma_post_recvv', 'rdma_post_readv', 'rdma_post_writev',
    'rdma_get_send_comp', 'rdma_get_recv_comp', 'rdma_reg_msgs', 'rdma_reg_read',
    'rdma_reg_write', 'rdma_dereg_mr'],
}

install_data('man/rdma_cm.7', 'man/rsocket.7', install_dir: rdmacm_mandir / 'man7')
foreach page, others : rdmacm_pages
  install_data('man' / page + '.3', install_dir: rdmacm_mandir / 'man3')
  foreach other : others
    install_symlink(other + '.3', pointing_to: page + '.3', install_dir: rdmacm_mandir / 'man3')
  endforeach
endforeach
