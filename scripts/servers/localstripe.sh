need_python localstripe==1.15.10
