- name: recall
  _target_: verl_loop.RecallLoop
